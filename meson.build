project('skimd', 'c',
  version: '0.2.0',
  license: 'Apache-2.0',
  meson_version: '>= 1.0',
  default_options: ['c_std=c11', 'cpp_std=c++17', 'buildtype=debugoptimized', 'warning_level=2'],
)

cc = meson.get_compiler('c')
add_project_arguments(
  '-D_GNU_SOURCE', '-DSKIMD_VERSION="@0@"'.format(meson.project_version()),
  '-Wshadow', '-Wstrict-prototypes', '-Wmissing-prototypes', '-Wvla',
  language: 'c',
)

root = include_directories('.')
libm = cc.find_library('m')
threads = dependency('threads')
jansson = dependency('jansson', static: true)
libyaml = dependency('yaml-0.1', static: true)
pcre2 = dependency('libpcre2-8', static: true)

# Static, so that the binary runs where they are not installed. GnuTLS has no usable archive.
uv_archive = cc.find_library('uv_a', static: true, required: false)
if not uv_archive.found()
  uv_archive = cc.find_library('uv', static: true) # Its name in later releases.
endif
libuv = declare_dependency(dependencies: [uv_archive, threads, cc.find_library('dl')])
microhttpd = declare_dependency(
  dependencies: [cc.find_library('microhttpd', static: true), dependency('gnutls')],
)

# Each folder declares <name>_dep. A folder may use only the ones above it.
subdir('base')
subdir('kernels')
subdir('backends')
subdir('server/model')
subdir('server/engine')
subdir('server/text')
subdir('server/hub')
subdir('proto')
subdir('server/generate')
subdir('server/http')
subdir('server')

skimd = executable('skimd', server_main, dependencies: server_dep, link_language: 'c', install: true)
if libcurl.found()
  executable('skimd-download', dependencies: [download_dep, libcurl], install: true)
endif
subdir('deploy')

if get_option('tests')
  cmocka = dependency('cmocka')
  subdir('tests/unit')
  subdir('tests/emulator')
  subdir('tests/kernels')
  subdir('tests/bench')
  subdir('tests/e2e')
  subdir('tests/fuzz')
  subdir('tests/deploy')
endif
