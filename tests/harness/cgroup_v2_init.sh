#!/bin/sh
# The tests' service in the virtual machine. It runs each line of base64 that comes on the second serial port as a
# script, and answers with the exit code and the output.
chmod 1777 /tmp /var/tmp
cd /tmp || exit
exec 3<> /dev/ttyS1
stty raw -echo <&3
echo ready >&3
while read -r script <&3; do
    # A file, since a pipe would be held open by whatever the script leaves running.
    rm -f /run/output
    sh -ec "$(echo "$script" | base64 -d)" < /dev/null > /run/output 2>&1 3>&-
    echo "$? $(base64 -w0 /run/output)" >&3
done
