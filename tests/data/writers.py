"""Writes one small dataset in each format. `data` maps a split to {image number: captions}."""

import base64
import csv
import html
import io
import json
import tarfile
from functools import cache

import openpyxl
import pyarrow
import pyarrow.parquet
from PIL import Image


@cache
def picture(number, kind="JPEG"):
    buffer = io.BytesIO()
    Image.new("RGB", (8, 8), (number * 37 % 256, number // 7 * 9 % 256, 90)).save(buffer, kind)
    return buffer.getvalue()


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, dict | list):
        content = json.dumps(content)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def put_images(folder, numbers):
    for number in numbers:
        put(folder / f"{number}.jpg", picture(number))


def put_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as shard:
        for name, content in members:
            content = content.encode() if isinstance(content, str) else content
            member = tarfile.TarInfo(name)
            member.size = len(content)
            shard.addfile(member, io.BytesIO(content))
    return path


def put_workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
        for cell in (cell for row in sheet for cell in row if cell.data_type == "f"):
            cell.data_type = "s"  # a caption may start with "="
    book.save(path)
    return path


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def pairs(images):
    return [(number, caption) for number, captions in images.items() for caption in captions]


def jsonl(folder, data):
    for split, images in data.items():
        put_images(folder / "images", images)
        rows = ({"image": f"images/{n}.jpg", "captions": texts} for n, texts in images.items())
        put(folder / f"{split}.jsonl", "\n".join(json.dumps(r, ensure_ascii=False) for r in rows))


def json_list(folder, data):
    for split, images in data.items():
        put_images(folder / "pictures", images)
        rows = [{"file_name": f"{n}.jpg", "text": text} for n, text in pairs(images)]
        put(folder / f"{split}.json", json.dumps({"data": rows}, indent=1))


def json_by_image(folder, data):
    rows = {}
    for split, images in data.items():
        put_images(folder, images)
        rows |= {f"{n}.jpg": {"caption": texts, "split": split} for n, texts in images.items()}
    put(folder / "meta_cap.json", rows)


def open_clip(folder, data):
    for split, images in data.items():
        put_images(folder / "images", images)
        rows = [(folder / f"images/{n}.jpg", text) for n, text in pairs(images)]
        put(folder / f"{split}.csv", table([("filepath", "title"), *rows], delimiter="\t"))


def imagefolder(folder, data):
    for split, images in data.items():
        put_images(folder / split, images)
        rows = [(f"{n}.jpg", json.dumps(texts)) for n, texts in images.items()]
        put(folder / split / "metadata.csv", table([("file_name", "text"), *rows]))


def workbook(folder, data):
    sheets = {}
    for split, images in data.items():
        put_images(folder / "images", images)
        sheets[split] = [("Photo", "Caption"), *((f"{n}.jpg", text) for n, text in pairs(images))]
    put_workbook(folder / "captions.xlsx", **sheets)


def parquet(folder, data):
    (folder / "data").mkdir()
    for split, images in data.items():
        rows = [{"image": {"bytes": picture(n), "path": None}, "text": t} for n, t in pairs(images)]
        for index, part in enumerate((rows[:1], rows[1:])):
            schema = pyarrow.Table.from_pylist(rows).schema
            path = folder / f"data/{split}-0000{index}-of-00002.parquet"
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(part, schema), path, 2)


def webdataset(folder, data):
    for split, images in data.items():
        for n, texts in images.items():
            members = [(f"a/{n}.json", json.dumps({"caption": texts})), (f"a/{n}.jpg", picture(n))]
            put_tar(folder / split / f"{n:05}.tar", members)
        put(folder / split / "sizes.json", {})


def clip_benchmark(folder, data):
    put(folder / "dataset_type.txt", "retrieval")
    for split, images in data.items():
        samples = [
            ((f"{n}.jpg", picture(n)), (f"{n}.txt", "\n".join(t))) for n, t in images.items()
        ]
        put_tar(folder / split / "0.tar", [member for sample in samples for member in sample])


def sidecar(folder, data):
    for split, images in data.items():
        put_images(folder / split, images)
        for number, texts in images.items():
            put(folder / split / f"{number}.txt", "\r\n".join(texts))


def coco(folder, data):
    for split, images in data.items():
        put_images(folder / f"{split}2017", images)
        files = {"images": [{"id": n + 7, "file_name": f"{n}.jpg"} for n in reversed(images)]}
        captions = [{"image_id": n + 7, "caption": text} for n, text in pairs(images)]
        put(folder / f"annotations/captions_{split}2017.json", files | {"annotations": captions})
        put(folder / f"annotations/instances_{split}2017.json", files | {"annotations": []})


def karpathy(folder, data):
    rows = []
    for split, images in data.items():
        put_images(folder / "val2014", images)
        for n, texts in images.items():
            sentences = [{"tokens": text.split(), "raw": text} for text in texts]
            name = "restval" if split == "train" and n % 2 else split
            rows.append(
                {
                    "filepath": "val2014",
                    "filename": f"{n}.jpg",
                    "split": name,
                    "sentences": sentences,
                }
            )
    put(folder / "dataset_coco.json", {"images": rows, "dataset": "coco"})


def flickr8k(folder, data):
    lines = []
    for split, images in data.items():
        put_images(folder / "Flicker8k_Dataset", images)
        lines += [f"{n}.jpg#0\t{text}\n" for n, text in pairs(images)]
        name = f"Flickr8k_text/Flickr_8k.{split.replace('val', 'dev')}Images.txt"
        put(folder / name, "".join(f"{n}.jpg\n" for n in images))
    put(folder / "Flickr8k_text/Flickr8k.token.txt", "".join([*lines, "9.jpg.1#0\tlost\n"]))
    put(folder / "Flickr8k_text/Flickr8k.lemma.token.txt", "".join(lines))


def flickr30k_kaggle(folder, data):
    rows = [row for images in data.values() for row in pairs(images)]
    put_images(folder / "flickr30k_images", dict(rows))
    lines = [f"{n}.jpg| 4{'|' if index else '  '} {text}" for index, (n, text) in enumerate(rows)]
    put(folder / "results.csv", "\n".join(["image_name| comment_number| comment", *lines]))
    put(folder / "flickr30k_images/results.csv", (folder / "results.csv").read_bytes())


def flickr_benchmark(folder, data):
    for split, images in data.items():
        put_images(folder / "Images", images)
        lines = [f"{n}.jpg,{text}" for n, text in pairs(images)]
        put(folder / f"flickr30k_{split}_karpathy.txt", "\n".join(["image,caption", *lines]))


def rsicd(folder, data):
    for split, images in data.items():
        put_images(folder / "RSICD_images", images)
        names, captions = zip(*pairs(images), strict=True)
        put(folder / f"rsicd_precomp/{split}_filename.txt", "".join(f"{n}.jpg\n" for n in names))
        put(folder / f"rsicd_precomp/{split}_caps.txt", "\n".join(captions) + "\n\n")


def iapr(folder, data):
    for n, [text] in (row for images in data.values() for row in images.items()):
        put_images(folder / "images/00", [n])
        description = f"<DESCRIPTION>{html.escape(text)};</DESCRIPTION>"
        document = f"<DOC>\n<NOTES>a & b</NOTES>{description}<IMAGE>images/00/{n}.jpg</IMAGE></DOC>"
        put(folder / f"annotations_complete_eng/00/{n}.eng", document)
        put(folder / f"annotations/00/{n}.eng", document)


def ecommerce(folder, data):
    for split, images in data.items():
        encode = base64.b64encode if split == "train" else base64.urlsafe_b64encode
        lines = [f"{n:032x}\t{encode(picture(n)).decode()}\n" for n in reversed(images)]
        put(folder / f"T2I_{split}.img.tsv", "".join(lines))
        texts = "".join(f"{n:032x}\t{text}\n" for n, text in pairs(images))
        put(folder / f"T2I_{split}.{'text' if split == 'train' else 'txt'}.tsv", texts)


def redcaps(folder, data, year=2017):
    rows = [row for images in data.values() for row in pairs(images)]
    for name, part in (("cats", rows[:1]), ("dogs", rows[1:])):
        put_images(folder / "images" / name, dict(part))
        posts = [{"image_id": str(n), "subreddit": name, "caption": text} for n, text in part]
        put(folder / f"annotations/{name}_{year}.json", {"info": {}, "annotations": posts})
