"""From a kernel to source text: the kernel IR, lowering, templates and printers."""
