"""One model, from the command line to the exec. Nothing here prints."""
