"""Using the winners: looking them up, calling them, running whole models, and exporting."""
