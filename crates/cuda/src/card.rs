use std::fmt;

use cudarc::driver::sys::CUdevice_attribute as Attribute;
use cudarc::driver::{DriverError, result};
use headspan_tensor::{Error, Result};

use crate::driver::{self, failed};

/// A compute capability: the generation of a GPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Capability {
    /// The 9 of 9.0.
    pub major: u32,
    /// The 0 of 9.0.
    pub minor: u32,
}

impl Capability {
    /// The T4's: the oldest that Headspan runs on.
    pub const TURING: Self = Self { major: 7, minor: 5 };
    /// The A100's.
    pub const AMPERE: Self = Self { major: 8, minor: 0 };
    /// The H100's and the H200's.
    pub const HOPPER: Self = Self { major: 9, minor: 0 };
}

impl fmt::Display for Capability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// What a GPU is. Asking takes none of its memory.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Card {
    /// Its number among the GPUs that this process sees.
    pub ordinal: usize,
    /// Its model, as `nvidia-smi` prints it.
    pub name: String,
    /// What tells it from every other GPU, in any process.
    pub uuid: [u8; 16],
    /// Its domain, bus and device on PCI, or zeros where the driver does not tell.
    pub pci_address: [u32; 3],
    /// Its generation.
    pub capability: Capability,
    /// The number of its streaming multiprocessors.
    pub multiprocessors: usize,
    /// The size of its L2 cache.
    pub l2_bytes: usize,
}

impl Card {
    /// Describes the GPU with this number.
    pub fn new(ordinal: usize) -> Result<Self> {
        let count = count()?;
        if ordinal >= count {
            return Err(Error::Unavailable {
                reason: format!(
                    "there is no GPU {ordinal}: this process sees {count}, numbered from 0"
                ),
            });
        }
        Self::query(ordinal).map_err(failed("describe the GPU"))
    }

    fn query(ordinal: usize) -> Result<Self, DriverError> {
        let device = result::device::get(ordinal as i32)?;
        // SAFETY: the driver has just returned this device.
        let number = |attribute| unsafe { result::device::get_attribute(device, attribute) };
        Ok(Self {
            ordinal,
            name: result::device::get_name(device)?,
            uuid: result::device::get_uuid(device)?.bytes.map(|byte| byte.to_ne_bytes()[0]),
            pci_address: [
                Attribute::CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID,
                Attribute::CU_DEVICE_ATTRIBUTE_PCI_BUS_ID,
                Attribute::CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID,
            ]
            .map(|part| number(part).unwrap_or(0) as u32),
            capability: Capability {
                major: number(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? as u32,
                minor: number(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)? as u32,
            },
            multiprocessors: number(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            l2_bytes: number(Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)? as usize,
        })
    }

    pub(crate) fn check_age(&self) -> Result<()> {
        let (Self { name, capability, .. }, oldest) = (self, Capability::TURING);
        if *capability < oldest {
            return Err(Error::Unavailable {
                reason: format!(
                    "the {name} has compute capability {capability}, but {oldest} or later is needed"
                ),
            });
        }
        Ok(())
    }
}

pub(crate) fn count() -> Result<usize> {
    driver::start()?;
    Ok(result::device::get_count().map_err(failed("count the GPUs"))? as usize)
}

#[cfg(test)]
mod tests {
    use super::{Capability, Card};

    #[test]
    fn an_old_card_is_refused_by_name() {
        let card = |major, minor| Card {
            ordinal: 0,
            name: "Tesla P100".into(),
            uuid: [0; 16],
            pci_address: [0; 3],
            capability: Capability { major, minor },
            multiprocessors: 56,
            l2_bytes: 4 << 20,
        };
        assert_eq!(
            card(6, 0).check_age().unwrap_err().to_string(),
            "the Tesla P100 has compute capability 6.0, but 7.5 or later is needed"
        );
        assert!(card(7, 5).check_age().is_ok() && card(10, 0).check_age().is_ok());
    }
}
