"""The files below a data set's folder that are in no sample: which are harmless, and what to say of the others."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from onecard.data.files import IMAGE_SUFFIXES
from onecard.data.labels import is_a_mask
from onecard.data.tree import Tree, folders_round, parts_of
from onecard.messages import some

# Litter, notes, code and weights. Names that start with a dot are never listed.
NO_LIST = re.compile(
    r"(?i)(^|/)(thumbs\.db|desktop\.ini|~\$.*|[^/.]*(readme|licen[cs]e|copying|citation|requirements|(\d|check|\b)sums)"
    r"[^/.]*(\.[\w.]*txt|\.md)?)$|\.(pdf|cff|bib|md5|py|ipynb|m|sh|pt|pth|ckpt|safetensors|onnx)$"
)
HARMLESS = NO_LIST.pattern + r"|\.(md|rst)$"
_OTHER_FORMATS = r"\.(hei[cf]|avif|jxl|jp2|exr|dng|cr2|nef|arw|psd|tga|dcm|nii|mp4|mov|avi|mkv)"
_MOST_GROUPS = 12


def describe_strays(tree: Tree, strays: Sequence[str], used: Collection[str]) -> str:
    """Return one message that names the files, says what they look like, and gives the keys that use or ignore them."""
    busy = {"", *(folder for file in used for folder in folders_round(file))}
    groups = defaultdict[tuple[str, str, str], list[str]](list)
    for file in strays:
        # The outermost folder that holds nothing of use can be ignored whole.
        idle = (folder[:-1] for folder in folders_round(file) if folder not in busy)
        folder, _, suffix = parts_of(file)
        groups[next(idle, folder), suffix, tree.doubts.get(file, "")].append(file)
    lines, patterns = [], dict[str, None]()
    for (place, suffix, doubt), files in list(groups.items())[:_MOST_GROUPS]:
        lines.append(f"{some(files, 3)}: {doubt or _looks_like(tree, files[0], suffix)}.")
        shared = f"{place}*{suffix}"
        is_safe = len(files) > 3 and not any(each.startswith(place) and each.endswith(suffix) for each in used)
        patterns |= dict.fromkeys([place] if place.rstrip("/") == place != "" else [shared] * is_safe or files[:3])
    rest = f" So do {len(groups) - len(lines):,} more kinds or folders." * (len(groups) > len(lines))
    return (
        f"{len(strays):,} file(s) in {tree.root} belong to no sample. {' '.join(lines)}{rest}\nState the samples with "
        "data.table=FILE.csv, starting from the one that `onecard data` writes. If these files mean nothing for this "
        f"run, add: 'data.ignore={json.dumps(list(patterns), ensure_ascii=False, separators=(',', ':'))}'"
    )


def _looks_like(tree: Tree, file: str, suffix: str) -> str:
    """Return a guess at what an unused file is, for the message."""
    if suffix in IMAGE_SUFFIXES:
        if is_a_mask(tree.root / file):
            return "labels, it seems, without an image or of a second kind (data.labels=FOLDER chooses the labels)"
        return "pictures without a partner, or without a place in this layout"
    if re.fullmatch(_OTHER_FORMATS, suffix):
        return f"{suffix} files are not read, so save them as PNG"
    if re.fullmatch(r"\.(zip|tar|t?gz|bz2|xz|7z|rar)", suffix):
        return "archives, which `onecard prepare` unpacks"
    if suffix in (".json", ".xml"):
        return "annotations, it seems. Only segmentation reads polygons: COCO's or labelme's, where there are no masks"
    return "of no kind that this layout has"
