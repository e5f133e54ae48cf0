"""The thread pool, alone and under the public functions."""
