"""Loops over trees.

`routing` turns rows into one bit for each row and condition, and the other loops read only those
bits. Rows are the vector lanes: arrays of rows are laid out as (blocks, anything, lanes), and
arrays of bits as (blocks, conditions), where an element has one bit for each lane.
"""
