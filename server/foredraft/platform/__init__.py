"""All that depends on the operating system: Linux, macOS or Windows.

Its modules import little, since the helper processes that use it must start quickly.
"""
