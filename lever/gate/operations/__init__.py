"""The kinds of operation that pass the pipeline."""
