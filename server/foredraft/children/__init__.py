"""Runs a function in a child process, with limits on its time and memory.

Native code can abort on a user's file, and one Jinja expression can take any amount of time or
memory. Only the kernel can refuse those, and only by ending a process.
"""
