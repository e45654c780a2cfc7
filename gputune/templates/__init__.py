"""CUDA templates: the files in cuda/, and for each variant a Python file with its knobs, rules and costs."""
