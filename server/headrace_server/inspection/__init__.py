"""The dry run and row lookup, behind `headrace plan` and `headrace rows`."""
