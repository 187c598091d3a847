"""What each layer is, apart from any framework: its options, its parameters and its function."""
