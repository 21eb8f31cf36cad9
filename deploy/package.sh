#!/usr/bin/env bash
# deploy/package.sh [FOLDER]: installs what is missing, builds a .deb in FOLDER, and prints its path.
# It has the CUDA kernels if there is an nvcc. $SKIMD_BUILD_DIR names a build to reuse, whose prefix becomes /usr.
set -euo pipefail
# shellcheck source=deploy/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"

build=$(realpath -m "${SKIMD_BUILD_DIR:-$root/build-package}")
out=$(realpath -m "${1:-$build}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
stage=$work/debian/skimd # Where dpkg-shlibdeps expects it.
umask 022

install_files() {
    local options=(--prefix=/usr -Dgpu_targets=all "--libdir=lib/$(dpkg-architecture -qDEB_HOST_MULTIARCH)")
    [[ -e $build/build.ninja ]] || options+=(-Dtests=false -Ddebug=false)
    configure "$build" "${options[@]}"
    ninja -C "$build"
    meson install -C "$build" --quiet --no-rebuild --strip --destdir "$stage"
    gzip -9n "$stage/usr/share/man/man1/skimd.1"
    install -D -m 600 "$root/deploy/systemd/skimd.env" "$stage/etc/skimd/skimd.env" # It may come to hold a token.
}

# Its place depends on how the toolkit was installed.
find_cuda_licence() {
    local toolkit file
    toolkit=$("$root/kernels/cuda/toolkit.sh" nvcc) || return
    for file in "$toolkit/EULA.txt" /usr/share/doc/cuda-cudart-*/copyright \
        "$toolkit"/dist-info/nvidia_cuda_runtime-*/licenses/License.txt /NGC-DL-CONTAINER-LICENSE; do
        [[ -f $file ]] && echo "$file" && return
    done
    say "The CUDA toolkit's licence must go into the package. Put it at $toolkit/EULA.txt."
    return 1
}

# Of everything that is linked statically.
install_licences() {
    local doc=$stage/usr/share/doc/skimd package licence
    mkdir "$doc/third-party"
    for package in libjansson-dev libmicrohttpd-dev libpcre2-dev libutf8proc-dev libuv1-dev libyaml-dev libstdc++6; do
        cp "/usr/share/doc/$package/copyright" "$doc/third-party/${package%-dev}"
    done
    if readelf -S "$stage/usr/bin/skimd" | grep nv_fatbin >/dev/null; then
        licence=$(find_cuda_licence)
        install -m 644 "$licence" "$doc/third-party/cuda-runtime"
    else
        say "This package has no CUDA kernels, and serves from the CPU only. Build it where nvcc is, for a GPU."
    fi
    cp "$root/deploy/debian/copyright" "$doc/"
}

write_control() {
    local script depends
    mkdir "$stage/DEBIAN"
    for script in postinst prerm postrm; do
        install "$root/deploy/debian/$script.sh" "$stage/DEBIAN/$script"
    done
    echo /etc/skimd/skimd.env >"$stage/DEBIAN/conffiles"
    echo 'activate-noawait ldconfig' >"$stage/DEBIAN/triggers"
    echo "libskim 1 skimd (>= $version)" >"$stage/DEBIAN/shlibs"
    (cd "$stage" && find usr -type f -exec md5sum {} +) >"$stage/DEBIAN/md5sums"
    touch "$work/debian/control"
    depends=$(cd "$work" && dpkg-shlibdeps -O --warnings=0 "$stage"/usr/bin/* "$stage"/usr/lib/*/libskim.so.1)
    cat >"$stage/DEBIAN/control" <<END
Package: skimd
Version: $version
Architecture: $architecture
Maintainer: ${DEBFULLNAME:-Local build} <${DEBEMAIL:-root@localhost}>
Installed-Size: $(du -sk "$stage" | cut -f1)
Depends: ${depends#*=}, ca-certificates
Section: net
Priority: optional
Description: server for language models over very long contexts
 skimd serves a Hugging Face model behind an OpenAI-compatible API, from an
 NVIDIA GPU or from the CPU. A GPU needs the driver, and no toolkit.
 This package also has libskim, a C library of its kernels.
END
}

install_packages dpkg-dev >&2
install_files >&2
install_licences
version=$("$stage/usr/bin/skimd" --version | cut -d' ' -f2)
architecture=$(dpkg --print-architecture)
write_control
package=$out/skimd_${version}_$architecture.deb
mkdir -p "$out"
dpkg-deb --root-owner-group -Zzstd -z9 --build "$stage" "$package" >&2
echo "$package"
