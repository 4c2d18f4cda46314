"""Captions and legends."""

import numpy as np

from onecard.data.pictures import captioned, with_legend


def test_a_legend_s_swatch_hides_none_of_the_name():
    picture, white = np.full((1, 200, 3), 255, np.uint8), (255, 255, 255)
    legend, alone = with_legend(picture, {"motorcycle": white}), captioned(picture, "motorcycle")
    assert (255 - legend).sum() == (255 - alone).sum() > 0
