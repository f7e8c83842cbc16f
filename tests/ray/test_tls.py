from ray._common.tls_utils import generate_self_signed_tls_certs
from testbed import Testbed


def test_the_certificate_that_rays_own_generator_makes_works(tmp_path):
    """It is its own authority, and lists IP addresses as DNS names."""
    for name, text in zip(("crt", "key"), generate_self_signed_tls_certs(), strict=True):
        (tmp_path / name).write_text(text)
    files = {"RAY_TLS_CA_CERT": "crt", "RAY_TLS_SERVER_CERT": "crt", "RAY_TLS_SERVER_KEY": "key"}
    with Testbed(env={"RAY_USE_TLS": "1", **{name: str(tmp_path / file) for name, file in files.items()}}) as bed:
        bed.add_node("head")
        assert bed.driver("report(ray.get(Tally.remote(1).add.remote()))").succeeds().first_report() == 2
