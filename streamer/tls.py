"""The one deviation from Python's TLS defaults, shared by the Kafka, OAuth and schema registry clients."""

import ssl


def allow_older_certificates(context: ssl.SSLContext) -> None:
    """Makes `context` accept certificates that lack some X.509 extensions, such as those of Strimzi's CA.

    Python rejects them by default since 3.13. Signatures, validity periods and the host name are still verified.
    """
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
