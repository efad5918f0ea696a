class Fingerprint:
    pass


fingerprint_of = None
