"""The records: every trial, in an HDF5 file that is whole at every moment."""
