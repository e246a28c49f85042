# What `consulhook reap` needs in Nomad, in every region. It never writes there.

# See every allocation. A narrower rule that withholds read-job stops the pass.
namespace "*" {
  capabilities = ["read-job"]
}

# See which nodes and regions are this cluster's.
node {
  policy = "read"
}
