"""A dataset as it was downloaded: a zip file, unpacked once into the cache folder."""

import hashlib
import json
import shutil
import zipfile
import zlib
from pathlib import Path

from filelock import FileLock

from detfit.datasets.formats.documents import encoding_of
from detfit.datasets.formats.names import is_split_name
from detfit.errors import UserError, first_line
from detfit.messages import logger
from detfit.storage import PARTIAL_SUFFIX, cache_folder, make_folder

_NAME_IS_UTF8 = 0x800


def unpacked(path: Path) -> Path:
    """The folder is named by the archive's content, so it is found again after a move and not after a change."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            content = json.dumps([(member.filename, member.file_size, member.CRC) for member in members])
            folder = cache_folder().absolute() / "archives" / hashlib.sha256(content.encode()).hexdigest()[:32]
            if not folder.is_dir():
                make_folder(folder.parent, "DETFIT_CACHE")
                with FileLock(folder.with_suffix(".lock")):  # every rank comes here
                    if not folder.is_dir():
                        logger.info(f"Unpacking {path} into {folder}.")
                        _extract(archive, folder)
        # The name of a folder around everything, such as `test_project`, must not be taken for a split's.
        entries = [entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX"))]
        is_wrapped = len(entries) == 1 and entries[0].is_dir() and not is_split_name(entries[0].name)
        return entries[0] if is_wrapped else folder
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise UserError(f"{path} is damaged or no zip file: {first_line(error)}. Download it again.") from None
    except (RuntimeError, OSError, ValueError) as error:  # a password, an unusual compression, a full disk
        raise UserError(
            f"Cannot unpack {path}: {first_line(error)}. Unpack it, and give data.root its folder."
        ) from None


def _extract(archive: zipfile.ZipFile, folder: Path) -> None:
    """`extractall` makes no links, writes nothing outside its folder, and stops a file at its declared size."""
    members = archive.infolist()
    needed, free = sum(member.file_size for member in members), shutil.disk_usage(folder.parent).free
    if needed > free:
        raise UserError(
            f"{archive.filename} unpacks to {needed / 2**30:.1f} GiB, and {folder.parent} has {free / 2**30:.1f} GiB "
            "free. Set DETFIT_CACHE to a folder on a larger disk."
        )
    # Many tools leave the names' encoding undeclared, and some on Windows write backslashes. Where the guess is wrong,
    # `ImageSearch` finds the images by their names in the annotations.
    names = {m: m.filename.encode("cp437") for m in members if not m.flag_bits & _NAME_IS_UTF8}
    encoding = encoding_of(b"\n".join(names.values()))
    for member in members:
        name = names[member].decode(encoding, "surrogateescape") if member in names else member.filename
        member.filename = name.replace("\\", "/")
    partial = folder.with_suffix(PARTIAL_SUFFIX)
    shutil.rmtree(partial, ignore_errors=True)  # what a killed process left
    try:
        partial.mkdir()
        archive.extractall(partial, members)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
