"""The rules that turn a graph's nodes into layers."""
