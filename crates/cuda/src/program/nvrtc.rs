use std::ffi::{CString, c_char};
use std::ptr::null_mut;
use std::sync::OnceLock;

use cudarc::nvrtc::sys::{self, nvrtcProgram, nvrtcResult};
use headspan_tensor::{Error, Result};

use super::{Compiled, Program};
use crate::Capability;
use crate::driver::recent_enough;

/// The major and minor version of NVRTC, or why it cannot be used.
pub fn version() -> Result<(i32, i32)> {
    static VERSION: OnceLock<Result<(i32, i32)>> = OnceLock::new();
    VERSION.get_or_init(load).clone()
}

fn load() -> Result<(i32, i32)> {
    // SAFETY: loading NVIDIA's library runs only its own initialisers.
    if !unsafe { sys::is_culib_present() } {
        let reason = "CUDA kernels are compiled by NVRTC, and libnvrtc.so was not found: install CUDA \
                      12 or later, or PyPI's nvidia-cuda-nvrtc, and put its folder in LD_LIBRARY_PATH";
        return Err(Error::Unavailable { reason: reason.into() });
    }
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the library is there, and every version has this call.
    check(unsafe { sys::nvrtcVersion(&mut major, &mut minor) })?;
    recent_enough("NVRTC", (major, minor))
}

fn check(status: nvrtcResult) -> Result<()> {
    status.result().map_err(|_| failed("answer a call".into(), format!("{status:?}")))
}

fn failed(doing: String, reason: String) -> Error {
    Error::Failed { system: "NVRTC", doing, reason }
}

/// The architecture to compile for, given those that NVRTC knows, each as 10 major + minor.
fn architecture(capability: Capability, known: &[i32]) -> Option<String> {
    let wanted = (10 * capability.major + capability.minor) as i32;
    Some(match *known.iter().filter(|&&known| known <= wanted).max()? {
        // Only the `a` form has `wgmma`, and it runs on this generation alone.
        90 if wanted == 90 => "sm_90a".into(),
        nearest if nearest == wanted => format!("sm_{nearest}"),
        nearest => format!("compute_{nearest}"),
    })
}

/// The architecture comes first.
pub(super) fn options(program: &Program, capability: Capability) -> Result<Vec<String>> {
    let ((major, minor), mut count) = (version()?, 0);
    // SAFETY: NVRTC is loaded.
    check(unsafe { sys::nvrtcGetNumSupportedArchs(&mut count) })?;
    let mut known = vec![0; count as usize];
    // SAFETY: there is room for as many as NVRTC has counted.
    check(unsafe { sys::nvrtcGetSupportedArchs(known.as_mut_ptr()) })?;
    let architecture = architecture(capability, &known).ok_or_else(|| Error::Unavailable {
        reason: format!("NVRTC {major}.{minor} has dropped compute capability {capability}"),
    })?;
    let fixed = [&format!("-arch={architecture}"), "-std=c++17", "--ptxas-options=-v"];
    Ok(fixed.into_iter().map(String::from).chain(program.defines.iter().cloned()).collect())
}

pub(super) fn compile(program: &Program, capability: Capability) -> Result<Compiled> {
    let options = options(program, capability)?;
    let is_ptx = options[0].contains("compute_");
    let options = Strings::new(options.iter().map(String::as_str))?;
    let files = || [&program.source].into_iter().chain(&program.headers);
    let names = Strings::new(files().map(|file| file.name))?;
    let texts = Strings::new(files().map(|file| file.text))?;
    let (names, texts, options) = (&names.pointers, &texts.pointers, &options.pointers);

    let (mut handle, headers) = (null_mut(), program.headers.len() as i32);
    let (header_texts, header_names) = (texts[1..].as_ptr(), names[1..].as_ptr());
    // SAFETY: the strings end in zeros and outlive the call, and both lists have `headers` entries.
    check(unsafe {
        sys::nvrtcCreateProgram(
            &mut handle,
            texts[0],
            names[0],
            headers,
            header_texts,
            header_names,
        )
    })?;
    let handle = Handle(handle);
    // SAFETY: as above.
    let status =
        unsafe { sys::nvrtcCompileProgram(handle.0, options.len() as i32, options.as_ptr()) };
    let log = handle.read(sys::nvrtcGetProgramLogSize, sys::nvrtcGetProgramLog)?;
    let log = String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n']).to_owned();
    if status != nvrtcResult::NVRTC_SUCCESS {
        return Err(failed(
            format!("compile {}", program.source.name),
            format!("{status:?}: {log}"),
        ));
    }
    let image = if is_ptx {
        handle.read(sys::nvrtcGetPTXSize, sys::nvrtcGetPTX)?
    } else {
        handle.read(sys::nvrtcGetCUBINSize, sys::nvrtcGetCUBIN)?
    };
    Ok(Compiled { image, log })
}

/// An array of C strings.
struct Strings {
    pointers: Vec<*const c_char>,
    _owners: Vec<CString>,
}

impl Strings {
    fn new<'a>(texts: impl Iterator<Item = &'a str>) -> Result<Self> {
        let owners: Result<Vec<_>, _> = texts.map(CString::new).collect();
        let owners = owners
            .map_err(|_| Error::Unsupported { reason: "a kernel's source holds a zero".into() })?;
        Ok(Self { pointers: owners.iter().map(|text| text.as_ptr()).collect(), _owners: owners })
    }
}

struct Handle(nvrtcProgram);

impl Handle {
    fn read(
        &self,
        size: unsafe fn(nvrtcProgram, *mut usize) -> nvrtcResult,
        contents: unsafe fn(nvrtcProgram, *mut c_char) -> nvrtcResult,
    ) -> Result<Vec<u8>> {
        let mut len = 0;
        // SAFETY: the program is alive.
        check(unsafe { size(self.0, &mut len) })?;
        let mut bytes = vec![0; len];
        // SAFETY: there is room for as many bytes as NVRTC has counted.
        check(unsafe { contents(self.0, bytes.as_mut_ptr().cast()) })?;
        Ok(bytes)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: this is the only handle.
        unsafe { sys::nvrtcDestroyProgram(&mut self.0) };
    }
}

#[cfg(test)]
mod tests {
    use super::{Capability, architecture};

    #[test]
    fn a_card_gets_machine_code_unless_it_is_newer_than_nvrtc() {
        let chosen = |major, minor| architecture(Capability { major, minor }, &[75, 80, 86, 90]);
        assert_eq!(chosen(8, 6).unwrap(), "sm_86");
        assert_eq!(chosen(9, 0).unwrap(), "sm_90a");
        assert_eq!(chosen(12, 0).unwrap(), "compute_90");
        assert_eq!(chosen(7, 0), None);
    }
}
