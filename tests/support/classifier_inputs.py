"""Fifty varied inputs for each kind of classifier."""

import io
import itertools
import random
from importlib.resources import files

from PIL import Image, ImageFilter

_THINGS = ["The film", "This blender", "Our hotel room", "Her second novel", "the soup", "MY PHONE"]
_VERDICTS = [
    "was a delight from start to finish.",
    "broke within a week, and nobody answered my emails.",
    "is neither good nor bad",
    "was not as dreadful as I had feared...",
    "costs 40 euros and comes in blue.",
    "had its moments, but I would not go back; still, the staff tried.",
    "!!! wow 🙂",
]
OPINIONS = [
    *(f"{thing} {verdict}" for thing, verdict in itertools.product(_THINGS, _VERDICTS)),
    "meh",
    "?",
    "Crème brûlée, déjà vu, naïve façade.",
    "很好看的电影",
    "Line one is happy.\r\nLine two\tis sad.",
    "[SEP] is only text here [MASK]",
    "It was fine. " * 120,
    "A slow start, and then a wonderful middle that falls apart. " * 12,
]

_WHO = ["Marie Curie", "Chimamanda Ngozi Adichie", "Dr. José Ñúñez-García", "washington", "Jordan"]
_NEWS = [
    "{} moved from Warsaw to Paris in 1891.",
    "On Friday, {} told Reuters that the United Nations would meet in New York City.",
    "Did {} ever work for Siemens, or was it Rolls-Royce?",
    "🎉 {} won the Nobel Prize, said the Swedish Academy.",
    "  Two spaces, then {},\nthen a line about Lake Titicaca.",
    "{}",
    "Apple and amazon are fruit and river to {}, who speaks French.",
    "The Reykjavík office of KPMG thanked {} (see 東京 too).",
    "{} " + "walked along the Thames with Ada Lovelace and then went home. " * 20,
]
NEWS = [
    *(story.format(who) for who, story in itertools.product(_WHO, _NEWS)),
    "nothing here has a name.",
    "1234 5678",
    "BERLIN, GERMANY: ANGELA MERKEL SPOKE",
    "Paris Hilton stayed at the Hilton in Paris.",
    "Llanfairpwllgwyngyll is in Wales.",
]


def encoded(image, image_format="PNG", **options):
    image.save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def photograph(name):
    """`china` or `flower`: the two that scikit-learn comes with."""
    return Image.open(io.BytesIO((files("sklearn.datasets.images") / f"{name}.jpg").read_bytes()))


def pictures():
    """Two photographs, cropped and saved in the ways that people's files differ."""
    chance, made = random.Random(0), []
    for number in range(40):
        whole = photograph(("china", "flower")[number % 2])
        left, top = chance.randrange(400), chance.randrange(250)
        part = whole.crop(
            (left, top, chance.randrange(left + 60, 641), chance.randrange(top + 60, 428))
        )
        part = part.filter(ImageFilter.GaussianBlur(3)) if number % 7 == 0 else part
        made.append(encoded(part, ("JPEG", "PNG", "WEBP", "BMP", "GIF")[number % 5]))
    temple, flower = photograph("china"), photograph("flower")
    (sideways := Image.Exif())[0x0112] = 6
    return [
        *made,
        *(encoded(flower.convert(mode)) for mode in ("L", "1", "P", "RGBA", "LA")),
        encoded(temple.convert("CMYK"), "JPEG"),
        encoded(temple.rotate(90, expand=True), "JPEG", exif=sideways),
        encoded(temple.resize((3000, 2000)), "JPEG"),
        encoded(flower.resize((20, 12))),
        encoded(flower.resize((900, 30))),
    ]
