---
features:
  - |
    On a cloud of 50 hosts or more, the scheduler predicts candidates from an
    index of providers, so it is fast for any flavor, image or zone. NUMA and
    PCI requests are fitted only to the best hosts.
  - |
    A site's own filter or weigher no longer turns off the shortcuts for
    Nova's, and can get its own by declaring ``saferaces_depends_on``.
    ``nova-saferaces status`` names the classes that declare nothing.
upgrade:
  - |
    Candidates are no longer reused by a request's shape. A burst of identical
    requests, or identical requests on a cloud of under 50 hosts, can be
    slower than in 0.2.0.
  - |
    ``[saferaces] candidate_reuse`` is now the greatest age of the index, and
    its default is 60 and not 5. A host that has just gained room may be
    overlooked for that long. Below about 15, or 40 at 10,000 hosts, some
    requests find the index too old and ask placement. Each scheduler reads
    placement in the background unless the option is 0.
