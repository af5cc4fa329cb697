"""One template per shape of loop nest. Each fills a KernelBuilder with a whole kernel."""
