"""What a pipeline keeps in its state location, a folder or an object store."""
