"""How a chat model marks its thoughts and its answer, and the reading of what it writes."""
