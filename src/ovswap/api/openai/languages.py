"""Turn the ways in which clients name a language into Whisper's codes."""

import re

_NAMES = """
    afrikaans:af albanian:sq amharic:am arabic:ar armenian:hy assamese:as azerbaijani:az
    bashkir:ba basque:eu belarusian:be bengali:bn bosnian:bs breton:br bulgarian:bg burmese:my
    cantonese:yue castilian:es catalan:ca chinese:zh croatian:hr czech:cs danish:da dutch:nl
    english:en estonian:et faroese:fo finnish:fi flemish:nl french:fr galician:gl georgian:ka
    german:de greek:el gujarati:gu haitian:ht haitian_creole:ht hausa:ha hawaiian:haw hebrew:he
    hindi:hi hungarian:hu icelandic:is indonesian:id italian:it japanese:ja javanese:jw
    kannada:kn kazakh:kk khmer:km korean:ko lao:lo latin:la latvian:lv letzeburgesch:lb
    lingala:ln lithuanian:lt luxembourgish:lb macedonian:mk malagasy:mg malay:ms malayalam:ml
    maltese:mt mandarin:zh maori:mi marathi:mr moldavian:ro moldovan:ro mongolian:mn myanmar:my
    nepali:ne norwegian:no nynorsk:nn occitan:oc panjabi:pa pashto:ps persian:fa polish:pl
    portuguese:pt punjabi:pa pushto:ps romanian:ro russian:ru sanskrit:sa serbian:sr shona:sn
    sindhi:sd sinhala:si sinhalese:si slovak:sk slovenian:sl somali:so spanish:es sundanese:su
    swahili:sw swedish:sv tagalog:tl tajik:tg tamil:ta tatar:tt telugu:te thai:th tibetan:bo
    turkish:tr turkmen:tk ukrainian:uk urdu:ur uzbek:uz valencian:ca vietnamese:vi welsh:cy
    yiddish:yi yoruba:yo
"""
_OTHER_CODES = {"cmn": "zh", "fil": "tl", "in": "id", "iw": "he", "jv": "jw", "nb": "no"}
"""What browsers and phones send for languages that Whisper has under another code."""
_CODES = dict(pair.split(":") for pair in _NAMES.split()) | _OTHER_CODES


def language_code(language: str) -> str:
    """From a code, a locale such as `en_US.UTF-8`, or an English name. Empty for `auto`."""
    whole = language.strip().strip("<|>").lower().replace(" ", "_")
    name = whole if whole in _CODES else re.split(r"[-_.]", whole)[0]
    return "" if name == "auto" else _CODES.get(name, name)
