# What `consulhook reap --apply` needs in Consul. For a report alone, "read"
# is enough in all three rules.

# List and delete login tokens.
acl = "write"

# List every node, and remove instances from the catalog.
node_prefix "" {
  policy = "write"
}

# List every instance, and remove those that the local agent still holds.
service_prefix "" {
  policy = "write"
}
