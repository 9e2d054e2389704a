"""What every dialect shares: a request's way to the engine, and its reply's way back."""
