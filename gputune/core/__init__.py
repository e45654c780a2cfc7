"""Plain values, which know of no GPU, compiler or file format."""
