import os
import subprocess

from trainmatrix.runtimes.network import find_network


def network(home, **variables):
    return find_network({"HOME": str(home), **variables})


def test_pips_mirror_and_certificate_are_handed_on_but_not_its_folders(tmp_path):
    (tmp_path / "ca.pem").touch()
    (tmp_path / "pip.conf").write_text(
        "[global]\nindex_url = https://me:50%25@mirror.example/simple\nfind-links = /wheels\n"
        f"extra-index-url =\n file:///index\n https://more.example/simple\ncert = {tmp_path}/ca.pem\n"
    )
    found = network(tmp_path, PIP_CONFIG_FILE=str(tmp_path / "pip.conf"))
    assert found.variables["UV_DEFAULT_INDEX"] == "https://me:50%25@mirror.example/simple"
    assert found.variables["UV_INDEX"] == "https://more.example/simple"
    assert found.certificates == tmp_path / "ca.pem"
    assert "/wheels" not in found.script()


def test_uvs_own_settings_come_before_pips(tmp_path):
    (tmp_path / "uv.toml").write_text('[[index]]\nname = "ours"\nurl = "https://uv.example/simple"\ndefault = true')
    found = network(tmp_path, UV_CONFIG_FILE=str(tmp_path / "uv.toml"), PIP_INDEX_URL="https://pip.example/simple")
    assert found.variables["UV_DEFAULT_INDEX"] == "ours=https://uv.example/simple"
    assert found.variables["PIP_INDEX_URL"] == "https://uv.example/simple"


def test_the_script_sets_a_proxy_exactly_and_nothing_else(tmp_path):
    proxy = "http://me:it's $(x)@proxy.example:3128"
    script = network(tmp_path, HTTPS_PROXY=proxy, GITHUB_TOKEN="t", PIP_CONFIG_FILE=os.devnull).script()
    shown = subprocess.check_output(["/bin/sh", "-c", f'{script}echo "$https_proxy|$GITHUB_TOKEN"'], env={}, text=True)
    assert shown == f"{proxy}|\n"
