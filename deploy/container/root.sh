#!/usr/bin/env bash
# root.sh PACKAGE FOLDER: fills FOLDER with the image's files: skimd from its .deb, and what it needs of this system.
set -euo pipefail
package=$1 image=$(realpath -m "$2")
user=65532
umask 022

# To the same path, following links.
take() {
    local file
    for file; do install -D -m "$(stat -L -c %a "$file")" "$file" "$image$file"; done
}

mkdir -p "$image"/{cache,dev,etc,proc,sys,tmp,usr/lib,usr/lib64,var/lib/dpkg/status.d}
chmod 1777 "$image/tmp" "$image/cache" # A new volume takes this mode, so any user id can download.
ln -sfn usr/lib "$image/lib"
ln -sfn usr/lib64 "$image/lib64"
dpkg-deb --fsys-tarfile "$package" | tar -x -C "$image" --no-same-owner ./usr/bin ./usr/share/doc

# NVIDIA's driver, which the container runtime mounts, needs the four small ones.
mapfile -t libraries < <(ldd "$image"/usr/bin/* | grep -oP '^\t(\S+ => )?\K/\S+' | sort -u)
libc=$(printf '%s\n' "${libraries[@]}" | grep '/libc\.so')
libraries+=("${libc%/*}"/lib{dl.so.2,m.so.6,pthread.so.0,rt.so.1})
take "${libraries[@]}" /etc/ssl/certs/ca-certificates.crt /etc/os-release /etc/debian_version /usr/share/common-licenses/*

# Their licences, and their versions where scanners look for them. dpkg may know a file with or without /usr.
mapfile -t files < <(realpath "${libraries[@]}" | sed 'p;s|^/usr||')
for name in ca-certificates $({ dpkg-query -S "${files[@]}" 2>/dev/null || true; } | cut -d' ' -f1 | sort -u); do
    take "/usr/share/doc/${name%%:*}/copyright"
    dpkg-query -s "${name%:}" >"$image/var/lib/dpkg/status.d/${name%%:*}"
done

printf 'root:x:0:0::/:\nskimd:x:%d:%d::/cache:\n' $user $user >"$image/etc/passwd"
printf 'root:x:0:\nskimd:x:%d:\n' $user >"$image/etc/group"
echo 'hosts: files dns' >"$image/etc/nsswitch.conf"
