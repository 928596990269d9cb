import pytest

from firmware_app.media.settings import OutputSettings


@pytest.mark.parametrize("publish", ["rtsp://a/x,rtmp://b/key", "/dev/video50;srt://b:1"])
def test_joined_addresses_are_refused(publish):
    with pytest.raises(ValueError, match="in brackets"):
        OutputSettings(publish=publish)


def test_an_address_may_contain_commas():
    address = "srt://a:1?streamid=#!::r=stage,m=publish"
    assert OutputSettings(publish=address).publish == (address,)
