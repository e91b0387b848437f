"""Data that a program hands over, in place of files."""

from comem_jax.data.in_memory.pictures import EncodedImage, ImageLike, as_image_source
from comem_jax.data.in_memory.tasks import InMemory, in_memory, rows_task, table_task

__all__ = [
    "EncodedImage",
    "ImageLike",
    "InMemory",
    "as_image_source",
    "in_memory",
    "rows_task",
    "table_task",
]
