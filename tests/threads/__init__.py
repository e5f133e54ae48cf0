import os

# The environment for a test of memory use: AddressSanitizer would hold on to what is freed.
REUSING_MEMORY = {"ASAN_OPTIONS": os.environ.get("ASAN_OPTIONS", "") + ":quarantine_size_mb=0"}
