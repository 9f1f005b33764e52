"""The child processes that load llama.cpp, and the pool that feeds and replaces them."""
