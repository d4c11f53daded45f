"""Published runs of llama.cpp, and what it takes to compare estimates with them."""
