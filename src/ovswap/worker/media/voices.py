"""Text to speech with the ONNX files of Piper's voices and of Kokoro."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ovswap.model_files.voices import KokoroVoice, PiperVoice, read_voice
from ovswap.protocol.base import JobFailed
from ovswap.protocol.frames import Report
from ovswap.protocol.loading import Load
from ovswap.protocol.media import Speak
from ovswap.protocol.tensors import Infer, Signature
from ovswap.worker.engines.base import BadJob
from ovswap.worker.engines.threaded import ThreadedEngine
from ovswap.worker.failures import NotANumber
from ovswap.worker.media.audio_files import Samples
from ovswap.worker.media.phonemes import PhonemizerMissing, phonemize, split_utterances
from ovswap.worker.media.speech import Utterance, encode_speech
from ovswap.worker.tensors.datatypes import dtype_of
from ovswap.worker.tensors.model import TensorModel

_UTTERANCE_PHONEMES = 200
"""About twelve seconds. Planning allows for the memory that this takes."""
_SLOWEST, _FASTEST = 0.5, 1.5
"""Past these the models slur, or phonemes can get no shorter, so the encoder does the rest."""
_WARM_UP_IDS = 8
_PIPER_PAUSE_SECONDS = 0.2
_PIPER_PEAK, _PIPER_MAX_GAIN = 0.9, 20
_KOKORO_RATE, _KOKORO_STYLE_WIDTH = 24_000, 256
_KOKORO_LANGUAGES = {
    "a": "en-us",
    "b": "en",
    "e": "es",
    "f": "fr",
    "h": "hi",
    "i": "it",
    "p": "pt-br",
}
"""espeak-ng's names, by the first letter of a name such as af_heart."""
_KOKORO_UNREADABLE = {"j": "Japanese", "z": "Chinese"}


class VoiceEngine(ThreadedEngine[Speak | Infer]):
    """Speaks with an ONNX voice, and answers requests with raw tensors as a tensor model would."""

    def __init__(self, order: Load) -> None:
        super().__init__()
        self._voice = read_voice(Path(order.path))
        self._model = TensorModel(order)

    @property
    def signature(self) -> Signature:
        return self._model.graph.signature

    def warm_up_job(self, *, thorough: bool) -> None:
        return None

    def warm_up(self, *, thorough: bool) -> None:
        """Without the phonemizer, which a client that sends tensors does not need."""
        ids = [[0] * _WARM_UP_IDS]
        piper = {"input": ids, "input_lengths": [_WARM_UP_IDS], "scales": [0, 1, 0], "sid": [0]}
        kokoro = {"input_ids": ids, "tokens": ids, "style": [[0] * _KOKORO_STYLE_WIDTH]}
        with contextlib.suppress(BadJob, NotANumber):  # A request for speech will report it.
            self._infer(**piper, **kokoro, speed=[1])

    def perform(self, job: Speak | Infer) -> Report:
        if isinstance(job, Infer):
            return self._model.infer(job)
        speed = min(max(job.speed, _SLOWEST), _FASTEST)
        if isinstance(self._voice, PiperVoice):
            utterances = self._piper(self._voice, job, speed)
        elif isinstance(self._voice, KokoroVoice):
            utterances = self._kokoro(self._voice, job, speed)
        else:
            return JobFailed(job=job.job, cause="its files no longer describe a voice")
        try:
            return encode_speech(job, utterances, job.speed / speed, self.report_progress)
        except (PhonemizerMissing, NotANumber) as error:
            return JobFailed(job=job.job, cause=str(error))

    def _piper(self, voice: PiperVoice, job: Speak, speed: float) -> Iterator[Utterance]:
        known, rate = voice.phoneme_id_map, voice.audio.sample_rate
        length_scale = voice.inference.length_scale / speed
        scales = voice.inference.noise_scale, length_scale, voice.inference.noise_w
        speaker = voice.default_speaker_id if job.speaker is None else job.speaker
        language, folder = voice.espeak.voice, job.phonemizer_folder
        sentences = phonemize(job.text, language, folder, voice.phoneme_type, voice.vowel_clusters)
        spoken = ([each for each in sentence if each in known] for sentence in sentences)
        pause = 0
        for phonemes in split_utterances(spoken, int(_UTTERANCE_PHONEMES / max(1, length_scale))):
            ids = [number for each in ("^", *phonemes) for number in known[each] + known["_"]]
            ids += known["$"]
            samples = self._infer(
                input=[ids], input_lengths=[len(ids)], scales=scales, sid=[speaker]
            )
            # As Piper does, since voices differ widely in loudness.
            gain = _PIPER_PEAK / max(float(np.abs(samples).max()), _PIPER_PEAK / _PIPER_MAX_GAIN)
            yield Utterance(np.pad(samples * np.float32(gain), (pause, 0)), rate)
            pause = int(rate * _PIPER_PAUSE_SECONDS / speed) if phonemes[-1] in ".!?" else 0

    def _kokoro(self, voice: KokoroVoice, job: Speak, speed: float) -> Iterator[Utterance]:
        assert job.voice_file is not None
        styles = _kokoro_styles(file := Path(job.voice_file))
        language = _kokoro_language(job.language, file.stem)
        known = voice.phoneme_ids
        # Piper's phonemes are decomposed, and this is the only one that Kokoro has whole.
        sentences = (
            [each for each in "".join(sentence).replace("c\u0327", "ç") if each in known]
            for sentence in phonemize(job.text, language, job.phonemizer_folder)
        )
        for phonemes in split_utterances(sentences, int(_UTTERANCE_PHONEMES * min(1, speed))):
            ids = [[0, *(known[each] for each in phonemes), 0]]
            style = styles[min(len(phonemes), len(styles) - 1)]  # There is one for each length.
            samples = self._infer(input_ids=ids, tokens=ids, style=[style], speed=[speed])
            yield Utterance(samples, _KOKORO_RATE)

    def _infer(self, **values: Any) -> Samples:
        """Values for which this export has no input are left out."""
        signature = self.signature
        if unknown := [each.name for each in signature.inputs if each.name not in values]:
            raise BadJob(f"this model cannot speak: it has an unknown input, {unknown[0]}")
        arrays = [np.array(values[each.name], dtype_of(each.datatype)) for each in signature.inputs]
        samples = self._model.output_for(arrays, 0).astype(np.float32).reshape(-1)
        if not np.isfinite(samples).all():
            raise NotANumber
        return samples


def _kokoro_styles(file: Path) -> NDArray[np.float32]:
    try:
        styles = np.fromfile(file, "<f4")
    except OSError as error:
        raise BadJob(f"cannot read the voice {file.name}: {error.strerror}") from None
    if not len(styles) or len(styles) % _KOKORO_STYLE_WIDTH:
        raise BadJob(
            f"the voice {file.name} should hold rows of {_KOKORO_STYLE_WIDTH} 32-bit floats"
        )
    return styles.reshape(-1, _KOKORO_STYLE_WIDTH)


def _kokoro_language(stated: str | None, name: str) -> str:
    if stated:
        language = stated.lower().replace("_", "-")
        if not (language.isascii() and language.replace("-", "").isalnum() and len(language) < 20):
            raise BadJob("language should be a code such as en-us or fr")  # Never a file's path.
        return {"en-gb": "en", "fr-fr": "fr"}.get(language, language)
    letter = name[0] if name[1:3] in ("f_", "m_") else "a"
    if letter in _KOKORO_UNREADABLE:
        raise BadJob(
            f"{name} speaks {_KOKORO_UNREADABLE[letter]}, for which ovswap cannot make Kokoro's "
            "phonemes; choose another voice, or give the text's language"
        )
    return _KOKORO_LANGUAGES.get(letter, "en-us")
