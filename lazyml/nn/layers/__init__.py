"""The layers, one file for each family. `lazyml.nn` exports them."""
