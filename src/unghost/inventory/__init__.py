"""The stores file, and the requests that cover all its stores."""
