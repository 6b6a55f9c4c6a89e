"""The command line: parses arguments, calls the layers below and renders what comes back."""
