"""Which files are media, and how long an audio clip is."""

import io

_ENDINGS = {
    "image": "apng avif bmp gif heic heif j2k jfif jp2 jpe jpeg jpg jxl pbm pgm png pnm ppm tga "
    "tif tiff webp",
    "audio": "aac aif aifc aiff au caf flac m4a mp3 oga ogg opus sph wav wma",
    "video": "avi m4v mkv mov mp4 mpeg mpg webm",
}
_KINDS = {ending: kind for kind, endings in _ENDINGS.items() for ending in endings.split()}


def kind_of(path: str) -> str | None:
    """The kind of media that a file's ending shows. It is also the name of the file's column."""
    _, dot, ending = path[-6:].rpartition(".")
    return _KINDS.get(ending.lower()) if dot else None


def duration_of(audio: bytes) -> float | None:
    """A clip's length in seconds, from its headers; None if they cannot be read."""
    from tinytag import TinyTag, TinyTagException

    try:
        tag = TinyTag.get(file_obj=io.BytesIO(audio), tags=False)
    except TinyTagException:
        return None
    if tag.duration and tag.bitrate and tag.is_lossless and audio.startswith(b"RIFF"):
        # A WAV that was written to a pipe claims the largest size that its header can hold.
        return min(tag.duration, len(audio) * 8 / (tag.bitrate * 1000))
    return tag.duration
