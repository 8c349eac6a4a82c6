"""Input and output: sources of rows, streaming to and from the GPU, and file formats."""
