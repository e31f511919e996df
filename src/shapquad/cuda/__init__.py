"""Loops for NVIDIA GPUs, through numba-cuda. Importing any module here loads CUDA.

A thread takes one row, and all threads of a block take the same steps, so warps do not diverge.
Rows are the last axis of every array, so a warp reads and writes neighbouring numbers. When rows
are few, the work is split into *parts* along the grid's second axis. Each part adds to sums of its
own, which takes no atomics and gives the same bits on every run.
"""
