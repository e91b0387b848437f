"""One picture is one example, whatever the names that it has or that it resembles."""

from comem_jax.data.task_reader import read_task
from tests.data.writers import picture, put, put_images, table


def test_a_photo_in_two_formats_is_read_once(tmp_path):
    put_images(tmp_path, [0])
    for name in ("0.heic", "0.txt", "1.heic", "1.txt"):
        put(tmp_path / name, "a cup")
    task = read_task(tmp_path, whole=True)
    assert [example.image.name for example in task.train] == ["0.jpg", "1.heic"]
    assert task.origin.ignored == (
        ("HEIC images not read, as each is there in another format too", 1),
    )


def test_a_file_whose_name_looks_like_a_gallery_is_one_image(tmp_path):
    put_images(tmp_path / "images", range(2))
    put(tmp_path / "images/shot 1.jpg, final.jpg", picture(2))
    rows = [("image", "caption"), ("0.jpg, 1.jpg", "a"), ("shot 1.jpg, final.jpg", "b")]
    task = read_task(put(tmp_path / "all.csv", table(rows)), whole=True)
    assert [e.image.name for e in task.train] == ["0.jpg", "1.jpg", "shot 1.jpg, final.jpg"]


def test_addresses_that_land_on_one_file_get_a_warning(tmp_path):
    put_images(tmp_path, range(2))

    def notes(*names):
        rows = [("image", "caption"), *((f"https://shop.example/{name}", name) for name in names)]
        return " ".join(read_task(put(tmp_path / "all.csv", table(rows))).origin.notes)

    assert "only in the query" in notes("0.jpg?id=1", "0.jpg?id=2")
    assert "only in the query" not in notes("0.jpg?id=1", "1.jpg?id=2")
