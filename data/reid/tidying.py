"""What folders of identities get wrong if they are taken at their word: masks, junk, distractors and cameras."""

import re
from collections import defaultdict
from dataclasses import replace

from onecard.data.files import spread
from onecard.data.labels import is_a_mask
from onecard.data.reid.people import JUNK, People, Shot
from onecard.data.wording import words_in
from onecard.messages import notice

_JUNK = re.compile(r"0*-0*1|junk", re.IGNORECASE)
_NOBODY = re.compile(r"distractors?|unknown", re.IGNORECASE)
_CAMERA = re.compile(r"(?i)(?:^|[-_. ]|^[-\d]+)c(?:am(?:era)?[-_ ]?|[-_]?(?=\d))(\d+|[a-z])(?=$|[-_. ]|[st]\d|f\d{3})")
_MOST_KINDS = 32


def tidied(people: People) -> People:
    everyone = list(dict.fromkeys([*people.train, *people.val, *people.query, *people.gallery]))
    masks = _masks_among(everyone)
    filed = {shot: _respelled(shot) for shot in everyone if shot.identity in shot.path.parent.parts[-2:]}
    people = people.map(lambda shots: [filed.get(shot, shot) for shot in shots if shot not in masks])
    # Where -1 is junk, as in Market-1501 and MARS, 0 is many different people. They serve in a gallery only.
    has_junk, identities = any(shot.identity == JUNK for shot in filed.values()), {shot.identity for shot in filed}
    nobody = {each for each in identities if _NOBODY.fullmatch(each) or (has_junk and not each.strip("0"))}
    named = people.map(lambda shots: [each for each in shots if each.identity not in nobody])
    return replace(named, gallery=people.gallery)


def _respelled(shot: Shot) -> Shot:
    """A camera in the file's name counts before a folder, which may be a tracklet. `cam_01` and `C1` are one."""
    found = _CAMERA.search(shot.path.stem) or _CAMERA.fullmatch(shot.camera or "")
    camera = (found[1].lower().lstrip("0") or "0") if found else shot.camera
    return Shot(shot.path, JUNK if _JUNK.fullmatch(shot.identity) else shot.identity, camera)


def _masks_among(shots: list[Shot]) -> set[Shot]:
    """Files are of one kind if their inner folder, words and format agree. A few of each kind are looked at."""
    kinds = defaultdict(list)
    for shot in shots:
        folder, words = shot.path.parent.name, [word for word in words_in(shot.path.stem) if word.isalpha()]
        kinds[folder * (folder != shot.identity), *words[-1:], shot.path.suffix].append(shot)
    largest = sorted(kinds.values(), key=len, reverse=True)[:_MOST_KINDS]
    # One identity's own pictures may well be plain.
    shared = (own for own in largest if len({(shot.identity, shot.path.parent) for shot in own}) > 1)
    masks = [own for own in shared if all(is_a_mask(shot.path) for shot in spread(own, 4))]
    if not masks or all(is_a_mask(own[0].path) for own in largest):
        return set()
    notice(f"{sum(map(len, masks)):,} image(s), such as {masks[0][0].path}, look like masks, so they are left out.")
    return {shot for own in masks for shot in own}
