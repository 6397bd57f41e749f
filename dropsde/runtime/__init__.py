"""Settings of the whole process (threads, torch's global state), changed safely and given back."""
