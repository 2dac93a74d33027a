"""Which of a host's interfaces are offered to the others."""

from hpcdl.system import interfaces


def test_the_fastest_comes_first_and_loopback_not_at_all(tmp_path, monkeypatch):
    addresses = {"lo": "127.0.0.1", "tun0": "10.0.0.1", "eth0": "10.0.1.1", "ib0": "10.0.2.1"}
    for name, speed in (("eth0", 10_000), ("ib0", 200_000)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "speed").write_text(f"{speed}\n")
    monkeypatch.setattr(interfaces, "_SYSFS", tmp_path)
    monkeypatch.setattr(interfaces, "ipv4_addresses", lambda: addresses)
    monkeypatch.delenv("HPCDL_NETWORK_INTERFACES", raising=False)
    assert list(interfaces.candidates()) == ["ib0", "eth0", "tun0"]
