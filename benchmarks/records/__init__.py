"""The record file and the regression gate."""
