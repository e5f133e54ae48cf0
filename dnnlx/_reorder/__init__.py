"""Copies an array into another layout and type, through the epilogue.

`plan` cuts the channels into ranges that are regular in both layouts, and turns each into a nest of loops around one
kernel that copies or transposes a tile. `driver` holds the descriptor, and runs the tiles on the thread pool.
"""
