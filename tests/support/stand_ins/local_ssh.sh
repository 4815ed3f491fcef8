# Stands in for ssh: it runs $LOGIN, and then its last argument on this host.
for command; do :; done
eval "$LOGIN"
exec sh -c "$command"
