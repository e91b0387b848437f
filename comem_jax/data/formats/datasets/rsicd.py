"""RSICD as retrieval papers have it: `SPLIT_caps.txt` and `SPLIT_filename.txt`, side by side.

The dataset's own `dataset_rsicd.json` is in Karpathy's format.
"""

from collections.abc import Iterator
from pathlib import Path

from comem_jax.data.files.text_files import filled_lines, read_lines
from comem_jax.data.reading import Format, Reading, Row, one_caption, refusal

_CAPTIONS_AN_IMAGE = (1, 5)  # test lists a name for each caption, and train for each five


def read_rsicd(path: Path, reading: Reading) -> Iterator[Row]:
    names_file, encoding = _names_file(path), reading.options.encoding
    reading.use(names_file)
    names = [name for _, name in filled_lines(names_file, encoding)]
    captions = list(read_lines(path, reading))
    counts = [count * len(names) for count in _CAPTIONS_AN_IMAGE]
    # Position is all that ties a caption to its image, so only the last lines may be dropped.
    while captions and not captions[-1].strip() and len(captions) not in counts:
        captions.pop()
    if len(captions) not in counts:
        cause = f"has {len(captions)} lines for the {len(names)} names in {names_file.name}."
        raise refusal(path, "", f"{cause} There must be one or five for each.")
    for index, caption in enumerate(captions):
        yield Row(
            names[index * len(names) // len(captions)], one_caption(caption), f"line {index + 1}"
        )


def _names_file(path: Path) -> Path:
    return path.with_name(path.name.removesuffix("_caps.txt") + "_filename.txt")


RSICD = Format(lambda p: p.name.endswith("_caps.txt") and _names_file(p).is_file(), read_rsicd)
